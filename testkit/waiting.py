import time


def wait_until(condition, seconds=60):
    """The limit only ends a hung test; nothing here asserts on speed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value
