"""Subjects who differ: by covariates, by latent class, and by normal random effects."""
