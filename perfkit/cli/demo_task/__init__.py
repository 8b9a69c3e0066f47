"""The model and the data that `perfkit demo` trains."""

EXPERIMENT = "perfkit-demo"
# The runs' names. Those in one process have a share of the whole peak of the first, the baseline.
BUDGETS = {"plain": None, "budget-0.6": 0.6, "budget-0.4": 0.4}
PIPELINE = "tuned-pipeline"
