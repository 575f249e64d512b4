"""The schedules of a warp-specialized team: a large layer on Hopper, with the weights in registers and shared memory.

Each of a block's four warpgroups has one role. The *producer* waits for the team's h, and has TMA bring it into a ring
in shared memory. The *multiplier* runs `wgmma` on it, with the weights as the left operand. The two others run the
cell. So the tensor cores work on one microbatch while another's h is made and sent.
"""
