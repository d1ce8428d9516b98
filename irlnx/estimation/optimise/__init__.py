"""Minimising objectives, one or thousands at a time. Nothing here knows of worlds or agents.

Terms that these modules share:

- The loss is an objective's mean negative log-likelihood per decision, with any penalty.
- A position is a vector of the P parameters in unconstrained coordinates, and an entry is one of
  them. N is a number of objectives, each of which is a member of a `Pool`.
- A unit is the distance along a coordinate that the optimiser treats as 1.
- A descent is one run of an optimiser from one start, and a plan is its stages of annealing.
- The weights are the entries with no range, such as a linear reward's coefficients.
- A kink is a discontinuity in the gradient of the loss, and a jump is one in the loss itself.
"""
