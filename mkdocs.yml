site_name: qjax
site_description: Neural-network quantization in JAX
strict: true
# The pages open from a folder, and ask no other host for anything.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site/style.css]
hooks: [docs/site/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, experiments, qjax]

nav:
  - Home: index.md
  - Learn:
      - tutorial.md
      - Guides:
          - guides/compare-schemes.md
          - guides/train-at-low-bits.md
          - guides/write-a-quantizer.md
          - guides/shrink-a-language-model.md
          - guides/ship-to-a-microcontroller.md
      - Notebooks:
          - notebooks/comparing_schemes.md
          - notebooks/static_and_learned_ranges.md
          - notebooks/finding_the_layer_that_hurts.md
          - notebooks/your_own_scheme_and_range_pass.md
          - notebooks/a_new_estimator.md
  - Manual:
      - Quantize: [concepts.md, schemes.md, recipes.md, methods.md, training.md, lora.md, extending.md]
      - Bring a model: [jax-models.md, onnx-import.md, tflite-import.md, hub.md, data.md]
      - Sequences: [transformers.md, language-models.md, generation.md, state.md]
      - Measure: [configs.md, metrics.md, workbench.md]
      - Ship: [export.md, onnxruntime.md, litert.md, microcontrollers.md, gguf.md, hardware.md]
      - Scale up: [gpu.md, devices.md]
      - Reference: [armnn-mindspore.md, file-format.md, limits.md]
  - Command line: cli.md
  - Python API:
      - api.md
      - api/models.md
      - api/quantize.md
      - api/schemes.md
      - api/ranges.md
      - api/methods.md
      - api/training.md
      - api/files.md
      - api/measuring.md
      - api/data.md
      - api/nn.md
  - Results: [results.md, speed.md]
  - Development: [development.md, architecture.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  # These are the anchors that git hosts give to headings.
  - toc: {permalink: true, slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 2
            extensions: [docs/api/option_tables.py]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            # A page names the members that are public.
            members: false
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
