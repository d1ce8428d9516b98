"""The likelihood of a model and its evidence, as a function of one vector of parameters."""
