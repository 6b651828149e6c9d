"""The plug-in behind `submitit.AutoExecutor(folder, cluster="asyncrunner")`."""
