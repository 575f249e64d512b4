"""The schedules of a bulk team: many sequences of a large layer, with the weights in shared memory.

A step is a plain product: 16 sequences as the left operand, times the block's columns of weights. Forward,
that is h times the gates of the block's units; backward, all gates' cotangents times those units. A warp
serves its sequences alone and meets only the same warp of the other blocks, so warps hide each other's
waits. A thread has two adjacent units of each group in two sequences, as sums and as an operand alike.
"""
