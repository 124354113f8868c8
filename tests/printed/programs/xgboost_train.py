import json
import sys

import numpy
import xgboost

x = numpy.random.default_rng(0).normal(size=(256, 4))
train, held = (xgboost.DMatrix(part, part.sum(1)) for part in (x[:192], x[192:]))
results = {}
sets = [(train, "train"), (held, "eval")]
xgboost.train({}, train, 4, evals=sets, evals_result=results, early_stopping_rounds=9)
with open(f"{sys.argv[1]}/truth.json", "w") as file:
    json.dump(results["eval"]["rmse"], file)
