# The deep spatial pyramid match kernel with a one-against-rest SVM. For its multi-scale form, use scales: [1.0, 1.5].
model:
  recipe: dspmk
  settings:
    scales: [1.0]
    levels: 3
