"""The MLflow store, the spool and its writer."""
