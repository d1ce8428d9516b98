"""Arrays in, arrays out: expectations, backups, recursions and fixed points.

Values are [S, *lanes], and Q is one such array for each action (see `actions`). Lanes are the
batch, and for some stances the offsets of a discount. They come last so that a gather moves whole
rows.
"""
