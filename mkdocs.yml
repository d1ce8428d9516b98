site_name: irlnx
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
hooks: [docs/hooks.py]
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/constructors.py]
            merge_init_into_class: true
            filters: ["!^_"]
            inherited_members: [summary, derive, predict, discount_band, mdp, demos, what_if, welfare, willingness_to_pay, score, actions, depth, n_actions, n_states]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
nav:
  - index.md
  - Manual:
      - data.md
      - variables.md
      - routes.md
      - agents.md
      - risk.md
      - memory.md
      - aggregators.md
      - fitting.md
      - inference.md
      - problems.md
      - samples.md
      - continuous.md
      - using-rewards.md
      - choices.md
      - preferences.md
      - hidden-actions.md
      - populations.md
      - modes.md
      - counterfactuals.md
      - reporting.md
      - ambiguity.md
      - learning.md
      - learning-results.md
      - configs.md
      - sweeps.md
      - saving.md
      - jax.md
      - scale.md
      - kernels.md
      - performance.md
  - glossary.md
  - reference.md
  - design.md
