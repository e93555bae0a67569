# pair grid train --config recipes/grid_sparse.yaml -o runs/sparse
# A large map, a distant goal and no shaping. Expect about 0.7 success within the 200 steps, after about 10 seconds.
size: 40
density: 0.3
min_distance: 50
shaping: 0
curriculum: false
steps: 614400
count_weight: 0.3
