import time


def wait_until(condition, seconds=60, pause=0.005):
    """The limit only ends a hung test; nothing here asserts on speed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return value
