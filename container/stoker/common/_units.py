"""The units that settings, logs and /status use."""

MB = 2**20


def to_mb(size_bytes: float) -> float:
    return round(size_bytes / MB, 1)


def to_ms(duration_s: float) -> float:
    return int(duration_s * 100_000 + 0.5) / 100  # Several times quicker than round().
