// Renders formulas and diagrams. Only a page that has any downloads the libraries.
const KATEX_URL = "https://cdn.jsdelivr.net/npm/katex@0.20.4/dist";
const MERMAID_URL = "https://cdn.jsdelivr.net/npm/mermaid@13.0.0/dist";

function loadResource(tagName, attributes) {
  return new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement(tagName), attributes, { onload, onerror }));
  });
}

async function renderFormulas() {
  const elements = document.querySelectorAll(".arithmatex");
  if (!elements.length) return;
  await Promise.all([
    loadResource("link", { rel: "stylesheet", href: `${KATEX_URL}/katex.min.css` }),
    loadResource("script", { src: `${KATEX_URL}/katex.min.js` }),
  ]);
  for (const element of elements) {
    // Arithmatex wraps a formula in \( \) or \[ \].
    const source = element.textContent.trim();
    katex.render(source.slice(2, -2), element, { displayMode: source.startsWith("\\["), throwOnError: false });
  }
}

async function renderDiagrams() {
  if (!document.querySelector(".mermaid")) return;
  await loadResource("script", { src: `${MERMAID_URL}/mermaid.min.js` });
  mermaid.initialize({ startOnLoad: false });
  await mermaid.run();
}

renderFormulas();
renderDiagrams();
