"""What the interpreter leaves behind. A block takes megabytes, and one process of the tests runs thousands."""

import gc

from interpreter.hardware import Block
from layers import Case, check

from pallas_kernels.geometry import BulkGeometry


def live_blocks():
    return sum(type(each) is Block for each in gc.get_objects())


def test_a_launch_frees_its_blocks_without_the_garbage_collector(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    before = live_blocks()
    check(Case(BulkGeometry(2, 1, 2), hidden=32, batch=3, steps=2, direction="forward"))
    assert live_blocks() <= before
