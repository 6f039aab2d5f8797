site_name: dtensor_rules
site_description: One-line DTensor sharding rules for custom PyTorch ops
site_dir: build/site

nav:
  - Home: index.md
  - Start:
      - concepts.md
      - install.md
      - tutorial-python.md
      - tutorial.md
      - entries.md
      - survey.md
  - Rules:
      - notation.md
      - rules.md
      - wrap.md
      - classes-and-modules.md
      - local.md
      - long-sequences.md
      - collectives.md
      - header.md
  - Checking:
      - checking.md
      - checking-details.md
      - explain.md
      - testing.md
  - Broken ops:
      - doctor.md
      - repair.md
      - trace.md
      - Common faults:
          - A catch-all kernel: problems/catch-all.md
          - A refused fake kernel: problems/register-fake.md
          - A library that does not load: problems/schema.md
          - A dropped op: problems/dropped-op.md
          - A composite op: problems/composite-op.md
  - Ops and models:
      - ops.md
      - losses.md
      - aten.md
      - liger.md
      - fla.md
      - bitsandbytes.md
      - transformers.md
      - models.md
      - training.md
  - Project:
      - performance.md
      - gpu.md
      - architecture.md
      - development.md
      - adding-a-clause.md
      - adding-an-op.md
  - API:
      - api/core.md
      - api/ops.md
      - api/testing.md
      - api/contrib.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light theme }

extra_css: [site.css]

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.superfences
  - pymdownx.highlight:
      pygments_lang_class: true
      extend_pygments_lang:
        - { name: rule, lang: python }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # reads the source, so it needs neither torch nor a build
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 76
            members_order: source
            separate_signature: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
