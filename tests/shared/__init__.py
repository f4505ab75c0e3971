import sys

import pytest

if sys.platform != "linux":
    pytest.skip("SharedStore needs Linux", allow_module_level=True)
