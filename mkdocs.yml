site_name: torch-mlu-cross
site_dir: out/site
# So that the pages open from a folder, with no server.
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/generated_pages.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [site.css]
markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            filters: ["!^_", "^__(add|sub|call|getitem|enter)__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_attribute_values: false
            show_root_heading: true
            show_root_full_path: false
            show_overloads: false
            show_source: false
            docstring_section_style: list

nav:
  - index.md
  - Learn:
      - first-cross.md
      - first-graph.md
      - first-sweep.md
  - Do a job:
      - op.md
      - mlu.md
      - gpu.md
      - factor.md
      - manifolds.md
      - false-measurements.md
      - graph-files.md
      - cameras.md
      - online.md
      - imu.md
      - robotics.md
      - constraints.md
      - control.md
      - sweeps.md
      - sweep-config.md
      - sweep-machines.md
      - sweep-porting.md
      - porting.md
  - Look it up:
      - reference/op.md
      - reference/factor.md
      - reference/tensor_orch.md
      - reference/commands.md
      - solving.md
      - compiler.md
      - elimination.md
      - online-method.md
      - sweep-cache.md
      - architecture.md
  - See the figures:
      - op-benchmark.md
      - factor-benchmark.md
      - online-benchmark.md
      - robotics-benchmark.md
      - cameras-benchmark.md
      - control-benchmark.md
      - sweep-benchmark.md
      - sweep-machines-benchmark.md
