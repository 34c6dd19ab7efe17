// Shows the API's description in Swagger UI.

const spec = await (await fetch("openapi.json")).json();
// Only the browser knows the prefix that a proxy strips.
spec.servers = [{ url: new URL(".", location.href).href.replace(/\/$/, "") }];
SwaggerUIBundle({ spec, dom_id: "#swagger-ui", deepLinking: true, validatorUrl: null });
