import os

from ts.utils.util import PredictionException


def handle(rows, context):
    about = context.manifest["model"]
    if rows is None:
        assert about["modelName"] != "broken"
        return None
    if context.get_request_header(0, "describe") == "True":
        return [{"owner": "the shop"}]
    body = rows[0].get("body")
    match body.get("do") if isinstance(body, dict) else None:
        case "raise":
            raise KeyError("oops")
        case "refuse":
            raise PredictionException("Not today", body["status"])
        case "exit":
            os._exit(3)
        case "return nothing":
            return None
        case "hang":
            os.read(os.pipe()[0], 1)
    headers = {key: context.get_request_header(0, key) for key in ("explain", "url_path")}
    size = context.system_properties["batch_size"]
    return [[context.model_name, about["modelVersion"], size, *headers.values()] for _ in rows]


def other(rows, context):
    return rows and ["the other function"] * len(rows)
