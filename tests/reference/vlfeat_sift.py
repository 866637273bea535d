"""VLFeat's own dense SIFT, through ctypes. It needs Debian's libvlfeat-dev."""

import ctypes
import ctypes.util
import functools
from ctypes import POINTER, c_double, c_float, c_int, c_void_p

import numpy as np

LIBRARY = ctypes.util.find_library("vl")


class _Filter(ctypes.Structure):
    """The start of VlDsiftFilter, whose accessors are inline and so not in the library."""

    _fields_ = (
        ("size_steps_bounds_geometry", c_int * 13),
        ("flat_window", c_int),
        ("window_size", c_double),
        ("count", c_int),
        ("length", c_int),
        ("frames", POINTER(c_double)),
        ("descriptors", POINTER(c_float)),
    )


@functools.cache
def _library():
    library = ctypes.CDLL(LIBRARY)
    library.vl_dsift_new_basic.restype = POINTER(_Filter)
    library.vl_dsift_process.argtypes = (POINTER(_Filter), c_void_p)
    return library


class VLFeatSIFT:
    """A filter for one image size, which keeps its buffers between calls."""

    def __init__(self, height, width, step, bin_size, flat_window=True):
        self.library, self.shape = _library(), (height, width)
        self.filter = self.library.vl_dsift_new_basic(width, height, step, bin_size)
        self.filter.contents.flat_window = flat_window

    def __call__(self, grey):
        """The (N, 128) descriptors and (N, 2) centres in pixels of an (H, W) image, as views of those buffers."""
        grey = np.ascontiguousarray(grey, dtype=np.float32)
        assert grey.shape == self.shape
        self.library.vl_dsift_process(self.filter, grey.ctypes.data)
        state = self.filter.contents
        frames = np.ctypeslib.as_array(state.frames, (state.count, 4))
        return np.ctypeslib.as_array(state.descriptors, (state.count, state.length)), frames[:, :2]

    def __del__(self):
        self.library.vl_dsift_delete(self.filter)
