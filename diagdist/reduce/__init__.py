"""`diagdist reduce`: shrink a failing job to one file that fails in the same way."""
