"""Python imports this at start-up, because ../run puts its folder on the path."""

import ctypes
import os
import traceback

try:
    driver = ctypes.CDLL(os.environ["SIMULATED_DRIVER"], ctypes.RTLD_GLOBAL)  # Before torch.
    from simulator.runtime import install

    install(driver)
except Exception:
    # Python would go on without the devices, and the tests would pass by being skipped.
    traceback.print_exc()
    os._exit(1)
