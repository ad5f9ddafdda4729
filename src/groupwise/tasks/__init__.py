"""Problems: built-in tasks, users' data, the held-out split and the order of training."""
