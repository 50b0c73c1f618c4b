"""Reading metrics as Prometheus and CloudWatch would."""

from prometheus_client.parser import text_string_to_metric_families


def samples(text):
    families = text_string_to_metric_families(text.decode())
    found = [((s.name, *s.labels.values()), s.value) for f in families for s in f.samples]
    assert len(dict(found)) == len(found), "Prometheus refuses a repeated series"
    return dict(found)


def published(events):
    """What CloudWatch would take from these events: a list of values for each metric."""
    values = {}
    for event in events:
        assert abs(event["_aws"]["Timestamp"]) > 1e12  # In milliseconds.
        [directive] = event["_aws"]["CloudWatchMetrics"]
        [dimensions] = directive["Dimensions"]
        assert len(directive["Metrics"]) <= 100
        for metric in directive["Metrics"]:
            value = event[metric["Name"]]
            numbers = value if isinstance(value, list) else [value]
            assert 0 < len(numbers) <= 100
            key = (metric["Name"], *(event[name] for name in dimensions))
            values.setdefault(key, []).extend(numbers)
    return values
