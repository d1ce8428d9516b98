"""scikit-learn's logistic regression, with no intercept and no penalty. imitation installs it."""

import numpy as np
from common import given, reply, timed
from sklearn.linear_model import LogisticRegression

regression = LogisticRegression(C=np.inf, fit_intercept=False)
fitted, seconds = timed(lambda: regression.fit(given["x"], given["y"]))
reply(weights=fitted.coef_[0], seconds=seconds)
