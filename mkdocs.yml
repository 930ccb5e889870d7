site_name: attn-jax
site_description: The Transformer of "Attention Is All You Need", and BERT, in JAX.
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/doctests.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            inherited_members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Start: index.md
  - Tutorial:
      - tutorial.md
  - Guides:
      - training.md
      - data.md
      - translating.md
      - mechanisms.md
      - variants.md
      - studies.md
      - notebooks.md
      - inspecting.md
      - pretrained.md
      - tasks.md
      - encoders.md
      - own-task.md
      - pretraining.md
      - causal.md
      - instructions.md
      - summarizing.md
      - multilingual.md
      - lora.md
      - deploying.md
      - tpu.md
  - Reference:
      - concepts.md
      - kernel.md
      - config.md
      - api.md
      - results.md
      - benchmarks.md
      - changelog.md
      - architecture.md
      - contributing.md
