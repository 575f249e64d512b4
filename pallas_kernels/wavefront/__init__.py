"""Runs the layers of a one-direction stack at once, each some steps behind the one that feeds it.

One launch has a team for each *stage*. Every other stage is a layer's recurrence, as it runs alone. Between two of
those, a *relay* multiplies by the upper layer's W. It holds W as a recurrence holds R, and has no cell.
"""
