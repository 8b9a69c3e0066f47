"""The model and the data that `perfkit demo` trains."""

EXPERIMENT = "perfkit-demo"
# The runs' names. A budget leaves room for that share of the first run's activations, beside the rest of
# its peak. A share of the whole peak would not do, since a GPU's workspaces outweigh so small a model.
BUDGETS = {"plain": None, "budget-0.6": 0.6, "budget-0.4": 0.4}
PIPELINE = "tuned-pipeline"
