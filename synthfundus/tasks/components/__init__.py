"""One module per kind of network. Each lists its `ComponentSpec`s in `SPECS`.

To add a network:

1. Subclass `ComponentConfig` in `config.components`, and add a `Recipe` field of that type,
   annotated with `Component`. The order of those fields is the training order.
2. Add a module here with a `Task` and a `ComponentSpec` of the field's name. `tasks.registry`
   discovers it. `disc_finder` is a short example.
3. If inference needs the network too, put its class in `networks` and its loader in
   `model.components`, because generation and filters cannot import `tasks`.
"""
