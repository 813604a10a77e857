"""The `unified-cache` command, and a client library for checking any SGLang server.

Commands      `cli` lists them. `demo`, `check`, `replay`, `plan` and `verify` each hold one
              command's options and output. They share `shared_options` and `terminal`.
Library       `client` speaks to a server, and `conversations` plays traffic against it.
              `exactness` and `consistency` check the replies.
"""
