site_name: nnx-fp8
site_description: FP8 training for Flax NNX
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # so that a reader's browser asks no other host
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_options: {returns_multiple_items: false}
            docstring_section_style: list
            members_order: source
            filters: public

nav:
  - Start:
      - index.md
      - getting-started.md
      - glossary.md
  - Convert your model:
      - converting.md
      - recipes.md
      - diagnostics.md
      - memory.md
      - trainer.md
      - migrating.md
  - Fine-tune:
      - fine-tuning.md
      - chats.md
      - hugging-face.md
  - Pre-train:
      - pretraining.md
      - training.md
      - scaling-out.md
      - buckets.md
  - Vision: vision.md
  - Reference:
      - api.md
      - data.md
      - models.md
      - checkpoints.md
      - delayed-scaling.md
      - performance.md
      - kernels.md
      - architecture.md
