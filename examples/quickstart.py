"""Stack loss at a plant that oxidises ammonia: fit, summarise and predict."""

from pathlib import Path

import numpy as np

import jaxreg

table = np.loadtxt(Path(__file__).parent / "data" / "stackloss.csv", delimiter=",", skiprows=1)
X, y = table[:, 1:], table[:, 0]

post = jaxreg.fit(X, y)
print(jaxreg.summary(post, ["air flow", "water temperature", "acid concentration"]))

lower, upper = jaxreg.predict(post, [[60, 20, 85]]).interval(0.95)
print(f"\n95% interval for a new day at (60, 20, 85): {lower[0]:.1f} to {upper[0]:.1f}")
