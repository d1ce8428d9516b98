"""Fitting subjects who differ by covariates, random effects or latent classes, with intervals."""
