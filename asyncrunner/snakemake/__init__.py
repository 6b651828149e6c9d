"""The plug-in behind `snakemake --executor asyncrunner`."""
