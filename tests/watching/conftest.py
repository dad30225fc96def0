from tests.watching.fake_time import clock  # noqa: F401
