"""The numerical core of planning: expectations, backups, recursions and fixed points.

Shapes use S for states, A for actions, T for times and B for the members of a batch. The batch axis
comes last, so that a gather moves whole rows. Q is held as a `Table`, which has an [S, B] array for
each action; see `actions`. A "pair" is a state and an action, and a "self" is the agent at one
time.
"""
