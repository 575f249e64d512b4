"""Runs some sequences again, with float32 products: those that float16 could not hold, and all after a stall.

A redo's launch follows every pass, and ends at once unless it finds such a sequence. So the host never waits.
"""
