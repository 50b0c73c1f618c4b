"""Callers that keep connections open can be moved to another server."""

from tests.harness import wait_for


def test_an_old_connection_a_stream_and_the_stop_each_end_a_connection(serve, tmp_path):
    server = serve(max_connection_s=2)

    def young():
        """A connection that was answered in time to be kept."""
        call = server.begin()
        reply = call.connection.getresponse()
        reply.read()
        return not reply.will_close and call.connection

    def is_closed_after_a_ping():
        aging.request("GET", "/ping")
        reply = aging.getresponse()
        return reply.read() and reply.status == 200 and reply.will_close

    aging, idle = wait_for(young), wait_for(young)
    assert server.invoke("stream").headers["Connection"] == "close"
    wait_for(is_closed_after_a_ping, "the connection to grow old")

    running = server.occupy(until=tmp_path / "go")
    server.process.terminate()
    assert idle.sock.recv(1) == b""
    idle.close()
    (tmp_path / "go").touch()
    assert running.reply().status == 200
