import sys

import pytest

if sys.platform != "linux":
    pytest.skip("these tests use /proc and namespaces", allow_module_level=True)
