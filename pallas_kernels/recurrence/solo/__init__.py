"""The schedules that redo a pass in which a team gave up. They are slow, and sure to end.

A warp runs a sequence alone, from the float32 weights as the caller gave them, so it waits for nothing and needs
nothing prepared. Its launch follows every pass that can stall and ends at once if none did, so the host never waits.
"""
