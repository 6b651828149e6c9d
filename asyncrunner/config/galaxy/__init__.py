"""What a config may say in Galaxy's terms: `galaxy_params`, and the arguments and answers of rule functions."""
