from stoker.tools import describe_error


def test_an_error_keeps_its_lines_but_cannot_steer_the_terminal():
    assert (
        describe_error(500, b"Traceback:\nline \x1b[2J\r\n") == "500: Traceback:\n  line \\x1b[2J"
    )
