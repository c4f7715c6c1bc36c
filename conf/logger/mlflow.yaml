# Needs the package mlflow or mlflow-skinny.
_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: pvlight
run_name: null
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,null} # null: the folder OUT/mlruns
