"""Give pytest `-p tests.gpu.python_device_plugin` for an `mlu` device that has no BANGPy."""

from ..mlu import stand_in


def pytest_configure():
    stand_in.install(bangpy_version=None)
