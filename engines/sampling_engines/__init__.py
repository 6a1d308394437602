"""Adapters, one for each inference engine. An adapter only translates: the sampling is the library's."""
