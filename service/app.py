"""Builds the FastAPI application from the modules in `routes`."""

import importlib
import pkgutil
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from partita.service import routes
from partita.service.http.context import Service
from partita.service.http.error_replies import framework_error, problems
from partita.service.http.guards import admit
from partita.service.http.middleware import RequestMiddleware
from partita.service.http.openapi import DESCRIPTION


def build_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Partita",
        version=version("partita"),
        description=DESCRIPTION,
        openapi_tags=[{"name": name} for name in ("plans", "jobs", "models", "inference", "catalog", "operation")],
        docs_url=None,
        redoc_url=None,
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        exception_handlers={HTTPException: framework_error, RequestValidationError: framework_error},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    modules = [
        importlib.import_module(f"{routes.__name__}.{each.name}") for each in pkgutil.iter_modules(routes.__path__)
    ]
    for module in modules:
        if hasattr(module, "public"):
            app.include_router(module.public)
        if hasattr(module, "router"):
            app.include_router(module.router, dependencies=[Depends(admit)], responses=problems(401, 403))
    app.add_middleware(RequestMiddleware, service=service)
    return app
