site_name: tinygrad_de
site_description: A small automatic differentiation framework that compiles training steps to native code

exclude_docs: "*.py"
hooks: [docs/reference.py] # It adds the API reference to the navigation.

nav:
  - Home: index.md
  - Start:
      - tour.md
      - from-pytorch.md
      - examples.md
  - Models:
      - arrays.md
      - writes.md
      - linear-algebra.md
      - probability.md
      - networks.md
      - sequences.md
      - local-and-shared-weights.md
      - transforms.md
  - Training:
      - optimizers.md
      - training.md
      - classic-methods.md
  - Looking inside:
      - gradient-checking.md
      - debugging.md
      - drawing.md
      - gallery.md
  - Speed:
      - jit.md
      - gpu.md
      - distributed.md
      - performance.md
  - Neighbours:
      - files.md
      - interoperability.md
  - The engine:
      - engine.md
      - writing-an-op.md

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
