"""Small chat templates that write tools and reasoning as each family of models does."""

TAGGED = """\
{% if tools %}[system]Tools: {{ tools | tojson }}
Reply with <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>{% endif %}
{% for m in messages %}[{{ m.role }}]{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", \
"arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}
{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"""

LLAMA_3 = """\
{% if tools %}[system]Functions: {{ tools | tojson }}{% endif %}
{% for m in messages %}[{{ 'ipython' if m.role == 'tool' else m.role }}]
{%- if m.tool_calls %}
{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at once.') }}{% endif %}
{"name": "{{ m.tool_calls[0].function.name }}", \
"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}
{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"""

PLAIN = """\
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""

# As Qwen3's, which leaves the model to open its reasoning.
THINKING = TAGGED + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
# As DeepSeek-R1's, which opens it for the model.
ALWAYS_THINKING = TAGGED + "<think>\n"
