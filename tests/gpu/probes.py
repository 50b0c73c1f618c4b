"""Questions for a server that runs tests/handlers/gpu_puppet.py."""


def free_mb(server):
    return server.invoke("evaluate", expression="torch.cuda.mem_get_info()[0] / MB").json["value"]
