"""A device's reusable buffers."""

from runtime.devices import memory


def test_what_a_peak_has_left_goes_when_the_pool_next_grows(rt, monkeypatch):
    monkeypatch.setattr(memory, "_STALE", 10)
    pool = memory.BufferPool(rt.hardware[0].resources.context, 1 << 30, 1 << 30)
    rare, usual = pool.take(4096), pool.take(4096)
    pool.give(rare)
    for _ in range(20):
        pool.give(usual)
        assert pool.take(4096) is usual
    pool.give(usual)
    pool.take(1 << 20)
    assert pool.take(4096) is usual and pool.take(4096) is not rare
