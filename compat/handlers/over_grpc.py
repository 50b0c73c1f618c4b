from ts.protocol.otf_message_handler import send_intermediate_predict_response
from ts.utils.util import PredictionException


def handle(data, context):
    if data is None:
        return None
    (row,) = data
    if "refuse" in row:
        raise PredictionException("The order was refused.", int(row["refuse"]))
    if "raise" in row:
        raise KeyError("a bug")
    for word in row.get("words", b"").split():
        send_intermediate_predict_response([bytes(word)], context.request_ids, "More", 200, context)
    if "bytes" in row:
        return [bytes(row["bytes"])]
    if "text" in row:
        return [row["text"].decode().upper()]
    if "header" in row:
        return [str(context.get_request_header(0, row["header"].decode()))]
    return [{name: repr(row[name]) for name in sorted(row)}]
