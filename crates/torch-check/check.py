"""Checks DLPack against PyTorch, both ways, on the device that STREAMFENCE_DEVICE names.

    cargo build -p torch-check
    python3 crates/torch-check/check.py target/debug/libtorch_check.so

A slow kernel precedes each hand-over, so a missing wait gives stale data. On a GPU, two controls
leave the wait out and must see that.
"""

import atexit
import contextlib
import ctypes
import json
import sys
import time
import unittest
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p, py_object

import numpy
import torch
from torch.multiprocessing.reductions import StorageWeakRef

NO_STREAM = -(2**63)
LEN = 24
# A capsule keeps the pointer to its name, so these must live for good.
FRESH = {True: b"dltensor_versioned", False: b"dltensor"}
USED = {True: b"used_dltensor_versioned", False: b"used_dltensor"}


def bind(library, name, result, *arguments):
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


capsule_new = bind(ctypes.pythonapi, "PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
capsule_get = bind(ctypes.pythonapi, "PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
capsule_rename = bind(ctypes.pythonapi, "PyCapsule_SetName", ctypes.c_int, py_object, c_char_p)

library = ctypes.CDLL(sys.argv.pop(1))
last_error = bind(library, "last_error", c_char_p)
release = bind(library, "release", None, c_void_p)


def checked(name, result, *arguments):
    function = bind(library, name, result, *arguments)

    def call(*values):
        if outcome := function(*values):
            return outcome
        raise BufferError(last_error().decode())

    return call


get_status = checked("status", c_bool, c_void_p)
upload = checked("upload", c_void_p, c_void_p, c_size_t)
slow_copy = checked("slow_copy", c_bool, c_void_p, c_void_p)
read_back = checked("read_back", c_bool, c_void_p, c_void_p, c_size_t)
describe = checked("describe", c_char_p, c_void_p)
import_managed = checked("import", c_void_p, c_void_p, c_bool)
export_managed = checked("export", c_void_p, c_void_p, c_int64, c_bool)
atexit.register(checked("stop_deleters", c_bool))


def status():
    values = (c_int64 * 4)()
    get_status(values)
    return list(values)


DEVICE_TYPE, DEVICE_ID, OUR_STREAM, _ = status()
ON_GPU = DEVICE_TYPE != 1
DEVICE = torch.device("cuda", DEVICE_ID) if ON_GPU else torch.device("cpu")


class Ours:
    """A tensor of the library's, with Python's side of the protocol."""

    def __init__(self, handle):
        self.handle, self.versioned, self.waits = handle, True, True

    def __del__(self):
        release(self.handle)

    @classmethod
    def of(cls, values):
        return cls(upload((ctypes.c_float * len(values))(*values), len(values)))

    @classmethod
    def late(cls, start):
        """Zeros now, and counting later."""
        tensor, source = cls.of([0] * LEN), cls.of(counting(start))
        slow_copy(tensor.handle, source.handle)
        return tensor

    @classmethod
    def from_dlpack(cls, tensor, versioned=True, waits=True):
        is_on_host = tensor.__dlpack_device__()[0] == 1
        stream = None if is_on_host else OUR_STREAM if waits else -1
        capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0) if versioned else None)
        managed = capsule_get(capsule, FRESH[versioned])
        capsule_rename(capsule, USED[versioned])
        return cls(import_managed(managed, versioned))

    def __dlpack_device__(self):
        return DEVICE_TYPE, DEVICE_ID

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        versioned = self.versioned and max_version is not None
        stream = -1 if not self.waits else NO_STREAM if stream is None else stream
        # A real binding gives the capsule a destructor, in case nobody consumes it.
        return capsule_new(export_managed(self.handle, stream, versioned), FRESH[versioned], None)

    def read(self, count=LEN):
        values = (ctypes.c_float * count)()
        read_back(self.handle, values, 4 * count)
        return list(values)


def counting(start):
    return [float(start + i) for i in range(LEN)]


def settled(values):
    tensor = torch.tensor(values, dtype=torch.float32).to(DEVICE)
    if ON_GPU:
        torch.cuda.synchronize()
    return tensor


def torch_slow_copy(to, source):
    if ON_GPU:
        torch.cuda._sleep(200_000_000)
    to.copy_(source)


def torch_late(start):
    tensor = settled([0] * LEN)
    torch_slow_copy(tensor, settled(counting(start)))
    return tensor


def on_stream(is_default=False):
    if is_default or not ON_GPU:
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.Stream())


class Check(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        # Loading a kernel and pinning memory wait for running kernels, and would hide a missing wait.
        Ours.from_dlpack(torch_late(0)).read()
        torch.from_dlpack(Ours.late(0)).tolist()

    def eventually(self, what, condition):
        deadline = time.monotonic() + 5
        while not condition():
            self.assertLess(time.monotonic(), deadline, f"expected that {what}")
            time.sleep(0.002)

    def setUp(self):
        # A test that has failed still holds its tensors.
        self.in_use = status()[3]

    def tearDown(self):
        self.eventually("our memory is free", lambda: status()[3] <= self.in_use)

    def each_way(self):
        for versioned, is_default in (True, False), (False, False), (True, True):
            yield versioned, on_stream(is_default)

    def test_an_import_follows_their_work(self):
        for versioned, stream in self.each_way():
            with self.subTest(versioned=versioned, stream=stream), stream:
                self.assertEqual(Ours.from_dlpack(torch_late(10), versioned).read(), counting(10))

    def test_an_export_follows_our_work(self):
        for versioned, stream in self.each_way():
            with self.subTest(versioned=versioned, stream=stream), stream:
                ours = Ours.late(20)
                ours.versioned = versioned
                self.assertEqual(torch.from_dlpack(ours).tolist(), counting(20))

    def sees_stale_data(self, hand_over):
        # Two streams may share a hardware queue, and then take turns anyway.
        for _ in range(4):
            with on_stream():
                if hand_over() == [0] * LEN:
                    return True
        return False

    @unittest.skipUnless(ON_GPU, "PyTorch is synchronous on the CPU")
    def test_control_an_import_without_its_wait_is_stale(self):
        self.assertTrue(self.sees_stale_data(lambda: Ours.from_dlpack(torch_late(1), waits=False).read()))

    @unittest.skipUnless(ON_GPU, "an export always waits on the CPU")
    def test_control_an_export_without_its_wait_is_stale(self):
        def hand_over():
            ours = Ours.late(1)
            ours.waits = False
            return torch.from_dlpack(ours).tolist()

        self.assertTrue(self.sees_stale_data(hand_over))

    def test_a_round_trip_shares_the_memory(self):
        with on_stream():
            source, theirs = Ours.of(counting(30)), torch_late(10)
            ours = Ours.from_dlpack(theirs)
            slow_copy(ours.handle, source.handle)
            back = torch.from_dlpack(ours)
            self.assertEqual(back.data_ptr(), theirs.data_ptr())
            self.assertEqual(theirs.tolist(), counting(30))

    def test_their_memory_outlasts_our_work(self):
        copy, theirs = Ours.of([0] * LEN), settled(counting(40))
        storage, ours = StorageWeakRef(theirs.untyped_storage()), Ours.from_dlpack(theirs)
        slow_copy(copy.handle, ours.handle)
        del theirs, ours
        self.eventually("their tensor is deleted", storage.expired)
        scribbles = [torch.tensor([-1.0] * LEN).to(DEVICE) for _ in range(4)]
        self.assertEqual(copy.read(), counting(40))
        del scribbles

    def test_our_memory_outlasts_their_work(self):
        with on_stream():
            copy, theirs = settled([0] * LEN), torch.from_dlpack(Ours.of(counting(50)))
            torch_slow_copy(copy, theirs)
            del theirs
            scribbles = [Ours.of([-1] * LEN) for _ in range(4)]
            self.assertEqual(copy.tolist(), counting(50))
            del scribbles

    def test_views_keep_their_layout(self):
        base = settled(counting(0)).view(4, 6)
        for view in base, base.t(), base[1:, ::2], base[2].expand(5, 6), base[1, 2], base[:0]:
            with self.subTest(shape=view.shape, strides=view.stride()):
                ours = Ours.from_dlpack(view)
                _, shape, strides, _ = json.loads(describe(ours.handle))
                self.assertEqual(shape, list(view.shape))
                if view.numel():
                    reach = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
                    self.assertEqual(ours.read(reach), counting(view.storage_offset())[:reach])
                self.assertEqual(torch.from_dlpack(ours).tolist(), view.tolist())

    def test_types_keep_their_codes(self):
        for dtype, code in [
            (torch.int8, 0), (torch.int64, 0), (torch.uint8, 1), (torch.float16, 2), (torch.float64, 2),
            (torch.bfloat16, 4), (torch.complex64, 5), (torch.bool, 6),
        ]:
            with self.subTest(dtype=dtype):
                theirs = torch.arange(5).to(dtype).to(DEVICE)
                ours = Ours.from_dlpack(theirs)
                self.assertEqual(json.loads(describe(ours.handle))[0], [code, 8 * dtype.itemsize, 1])
                back = torch.from_dlpack(ours)
                self.assertEqual((back.dtype, back.tolist()), (dtype, theirs.tolist()))

    @unittest.skipIf(ON_GPU, "NumPy has host memory only")
    def test_numpys_reversed_and_read_only_arrays_come_back_the_same(self):
        array = numpy.arange(LEN, dtype=numpy.float32).reshape(4, 6)[::-1, ::-2]
        array.flags.writeable = False
        back = numpy.from_dlpack(Ours.from_dlpack(array))
        self.assertEqual((back.tolist(), back.flags.writeable), (array.tolist(), False))

    @unittest.skipUnless(ON_GPU, "there is no other device")
    def test_a_tensor_of_another_device_is_refused(self):
        with self.assertRaisesRegex(BufferError, "move the tensor"):
            Ours.from_dlpack(torch.zeros(3))


if __name__ == "__main__":
    print(f"PyTorch {torch.__version__} on {DEVICE}", flush=True)
    # The exit must be clean even with deleters under way. Handlers run last in, first out.
    atexit.register([Ours.from_dlpack(settled([0.0])) for _ in range(200)].clear)
    unittest.main(verbosity=2)
