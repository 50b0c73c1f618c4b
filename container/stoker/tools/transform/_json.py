"""JSON that is filtered and joined as text, since parsing would round its numbers. No I/O.

A value is either a str of JSON, or a list or dict of such values.
"""

import json
import re
from typing import Any

_DECODER = json.JSONDecoder(parse_int=str)  # Python refuses to convert a very long one.
_BETWEEN_VALUES = re.compile(r"[\s,:]*")


def checked(text: str) -> str:
    try:
        _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at character {error.pos + 1} ({error.msg})") from None
    return text


def opened(value: Any) -> Any:
    """An array's or an object's text, as a list or dict of the texts in it."""
    if not isinstance(value, str) or (text := value.strip())[0] not in "[{":
        return value
    parts, end = [], 1
    while (between := _BETWEEN_VALUES.match(text, end)) and between.end() < len(text) - 1:
        end = _DECODER.raw_decode(text, between.end())[1]
        parts.append(text[between.end() : end])
    if text[0] == "[":
        return parts
    return dict(zip(map(json.loads, parts[::2]), parts[1::2], strict=True))


def text_of(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(text_of, value))}]"
    if isinstance(value, dict):
        members = (f"{json.dumps(k, ensure_ascii=False)}:{text_of(v)}" for k, v in value.items())
        return f"{{{','.join(members)}}}"
    return str(value)


def joined(record: str, result: str) -> str:
    if not record.lstrip().startswith("{"):
        return f'{{"SageMakerInput":{record},"SageMakerOutput":{result}}}'
    members, _, tail = record.rpartition("}")
    comma = "" if members.strip() == "{" else ","
    return f'{members}{comma}"SageMakerOutput":{result}}}{tail}'
